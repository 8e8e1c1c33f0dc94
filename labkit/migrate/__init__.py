"""Bring what users stored with an earlier release to today's formats. Nothing else knows that there were earlier ones.

There is a module for each kind of stored thing, with one step for each version of its format. The command line
runs the steps before it calls an application. A step never destroys what it reads: the original is always kept.
"""
