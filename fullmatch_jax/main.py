"""`python -m fullmatch_jax.main`, which is the same as `fullmatch train`."""

from fullmatch_jax import cli

if __name__ == "__main__":
    cli.run("train")
