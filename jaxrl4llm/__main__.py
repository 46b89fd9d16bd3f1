import sys

from jaxrl4llm.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
