"""metaloom: a multi-task pretraining engine."""
