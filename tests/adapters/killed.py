"""Runs an example to its end, and then again until a SIGKILL just before it would replace its Nth checkpoint.

killed.py N FINISHED_FOLDER KILLED_FOLDER EXAMPLE TARGET [OPTION...]
"""

import itertools
import os
import runpy
import signal
import sys

last, finished, killed, example, target, *options = sys.argv[1:]
saves = itertools.count(1)


def count_a_save(path):
    if str(path).startswith(killed) and next(saves) == int(last):
        sys.stdout.flush()
        os.kill(os.getpid(), signal.SIGKILL)


def watch_renaming(event, arguments):
    if event == "os.rename":
        count_a_save(arguments[1])


sys.addaudithook(watch_renaming)
names = runpy.run_path(example)
if tf := names.get("tf"):  # It renames files without Python.
    save = tf.train.CheckpointManager.save
    tf.train.CheckpointManager.save = lambda manager: count_a_save(manager.directory) or save(manager)
for folder in (finished, killed):
    names["main"]([target, folder, *options], standalone_mode=False)
