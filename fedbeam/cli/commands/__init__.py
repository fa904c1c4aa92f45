"""One module for each command, under the command's name.

A module's docstring is the command's help. It has an `EXAMPLE`, `add_arguments(parser)` and
`run(arguments)`, which may return an exit status. All are imported for every command, so they
import anything heavy inside `run`.
"""
