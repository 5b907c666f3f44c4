"""What chat completions and text completions share."""
