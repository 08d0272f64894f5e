"""`python -m xsarchive`."""

from xsarchive.cli import main

if __name__ == "__main__":
    main()
