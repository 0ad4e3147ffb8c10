import re

import jobs


def test_the_example_of_the_operations_page_runs():
    page = (jobs.ROOT / "docs/operations.md").read_text()
    jobs.succeeded(jobs.script(2, re.search(r"```python\n(.*?)```", page, re.DOTALL)[1]))
