"""Present a Plan as data or text, for `launch explain`, `check`, `fit` and `export`."""
