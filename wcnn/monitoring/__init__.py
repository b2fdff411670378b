"""The trained model and live monitoring. This package needs neither torch nor scikit-learn."""
