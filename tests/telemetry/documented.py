"""The queries of docs/reference/sql.md, by their headings."""

import re
from pathlib import Path

PAGE = (Path(__file__).parents[2] / "docs/reference/sql.md").read_text()
DOCUMENTED = dict(re.findall(r"### (.*?)\n.*?```sql\n(.*?)```", PAGE, re.DOTALL))
