"""Many styles of pmap code, each with values of its own. `train.py STEPS` runs them all."""

import sys

import late
import styles

for story in (*styles.STORIES, *late.STORIES):
    print(story.__name__)
    story(int(sys.argv[1]))
