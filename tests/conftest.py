"""Ends every run with one line that counts the tests."""


def pytest_unconfigure(config):
    terminal = config.pluginmanager.get_plugin("terminalreporter")
    if terminal is None or not terminal.stats:
        return
    count = {name: len(reports) for name, reports in terminal.stats.items()}
    failed = count.get("failed", 0) + count.get("error", 0)
    skipped = f", {count['skipped']} skipped" if "skipped" in count else ""
    terminal.write_line(f"{count.get('passed', 0)} passed, {failed} failed{skipped}")
