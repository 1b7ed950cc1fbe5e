"""`label`: a local web page that goes from no labels to a fitted run."""
