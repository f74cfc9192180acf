"""The daemon process: signals, reloads, and a supervised worker for each subscription."""
