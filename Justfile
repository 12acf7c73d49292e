set positional-arguments

# List the recipes
default:
    @{{ quote(just_executable()) }} --list

# Run a cluster on this machine until interrupted
up *options:
    infra/run apportion up "$@"

# Watch a team borrow idle GPUs and give them back
demo:
    infra/run apportion demo

# Run the tests; arguments go to pytest
test *arguments:
    infra/run pytest "$@"

# Run the tests that need no servers
test-fast *arguments:
    infra/run pytest -n 2 tests/unit tests/property "$@"

# Check style, types and the layers
lint:
    infra/run infra/lint

# Pin the newest versions that pyproject.toml allows (needs uv)
pin:
    uv pip compile pyproject.toml --extra dev --extra cuda12 --universal --python-version 3.11 --upgrade \
        --no-header --no-annotate --quiet --output-file infra/constraints.txt

# Draw the plots of docs/performance.md again from its tables (needs uv)
plots:
    uv run --script infra/plots.py
