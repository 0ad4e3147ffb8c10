"""`python -m roundel` is the `roundel` command."""

from roundel.cli import main

if __name__ == "__main__":
    main()
