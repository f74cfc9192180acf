"""The delivery core. dispatcher.py has the path of one message, and worker.py assembles the parts."""
