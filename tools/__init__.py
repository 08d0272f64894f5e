"""Development scripts. Run each as `python -m tools.<package>.<script>`."""
