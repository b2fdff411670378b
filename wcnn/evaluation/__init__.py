"""Evaluation metrics, figures and HTML reports."""
