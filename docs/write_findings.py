"""Prints the catalogue of findings, from the texts of `fkat explain`. `make api` writes it to findings.md."""

from fkat_core._plugins.catalogue import load_catalogue

INTRODUCTION = """\
# Findings

A finding is something that fkat has seen go wrong in a run. It is printed when it arises, leads the summary and the
report, and goes to the sinks. Each has a kind, shown in brackets. `fkat explain KIND` prints what this page says of it.
`fkat diagnose` judges a run again, and a finding that later evidence contradicts is withdrawn.

## Ignoring a finding

If a finding is about something that you do on purpose, name its kind in one of these ways:

| Where | How |
|---|---|
| On the line that the finding names | `model.eval()  # fkat: ignore[wrong_mode]`. Commas separate several kinds |
| In the environment | `FKAT_IGNORE="input_bound, slow_step@train.py:41"` |
| In [fkat.toml](settings.md) | `ignore = ["input_bound", "slow_step@train.py"]` |

A kind alone is ignored everywhere. After `@` comes a file, or the end of its path, and perhaps a line.

An ignored finding is not printed, reaches no sink and so alerts nobody, and fails no gate of `fkat compare`. The
summary names its kind, and its JSON keeps it under `ignored_findings`. The setting also holds when you read a run
that was made without it. A crash or a hang is no finding, and cannot be ignored.
"""


def main() -> None:
    print(INTRODUCTION, end="")
    for kind, by_plugin in load_catalogue().items():
        print(f"\n## {kind}")
        for plugin, explanation in by_plugin.items():
            print(f"\n{explanation.meaning} From [{plugin}](../plugins/fkat-{plugin}/README.md).")
            print(f"\n**How it is measured.** {explanation.method}")
            print(f"\n**What to try.** {explanation.advice}")


if __name__ == "__main__":
    main()
