"""Refusing an option that is given two values, where the parser would keep the last without a word."""

from typing import Any

from typer.core import TyperGroup

from wsimil.errors import UsageError

# These say what the data are. For the others, a script may count on a later value overriding an earlier one.
_SINGLE = {
    "--annotations", "--apart", "--event", "--features", "--groups", "--labels", "--masks", "--model", "--normal",
    "--patient", "--slides", "--splits", "--target",
}  # fmt: skip


class SingleValueGroup(TyperGroup):
    def resolve_command(self, ctx: Any, args: list[str]) -> tuple[str | None, Any, list[str]]:
        name, command, rest = super().resolve_command(ctx, args)
        if command and not ctx.resilient_parsing:
            _refuse_repeats(command, rest)
        return name, command, rest


def _refuse_repeats(command: Any, args: list[str]) -> None:
    if isinstance(command, TyperGroup):
        if args and args[0] in command.commands:
            _refuse_repeats(command.commands[args[0]], args[1:])
        return
    single = _SINGLE & {flag for parameter in command.params if not parameter.multiple for flag in parameter.opts}
    values: dict[str, str] = {}
    for word, following in zip(args, [*args[1:], ""], strict=False):
        flag, equals, attached = word.partition("=")
        value = attached if equals else following
        if flag in single and values.setdefault(flag, value) != value:
            raise UsageError(
                f"{flag} was given twice ({values[flag]} and {value}), and takes one value",
                "keep one, or run the command once for each",
            )
