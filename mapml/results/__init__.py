"""What the estimators return, and how it is shown."""
