"""What is kept on disk: workdirs, checkpoints and models from the Hub."""
