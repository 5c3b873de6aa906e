"""`check --installed`: what each distribution needs in order to run on today's JAX.

distributions.py  which distributions there are, and their files
needs.py          the names of JAX that their source uses
probe.py          which of those JAX has, by itself and under each option of `run`
pins.py           the requirements that today's JAX breaks
survey.py         all of the above, as a verdict for each distribution
"""
