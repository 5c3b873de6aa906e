"""`check --installed`: what each distribution needs in order to run on today's JAX.

distributions.py  which distributions there are, with their files and requirements
needs.py          the names of JAX that their source uses
availability.py   which of those JAX has, by itself and under each option of `run`
importing.py      whether they import, tried in another process
tried.txt         the releases on which this project's tests run a program
verdicts.py       all of the above, as a verdict for each distribution
report.py         the verdicts as text or JSON
"""
