"""Run folders: their files, records, checkpoints and logs, and their old formats."""
