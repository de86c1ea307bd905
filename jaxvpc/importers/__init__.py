"""Other tools' models and runs."""
