"""Arguments, progress and exit codes. Commands import their work lazily, so --help is quick."""
