"""What runs inside the training process. Standard library and torch only."""
