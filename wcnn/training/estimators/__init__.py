"""The components of a model that are fitted without gradient descent."""
