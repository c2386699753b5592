"""A script's syntax tree, from tree-sitter's Bash grammar.

That grammar's own lexer rejects valid words, such as `${A:-["b"]}` and `$(((a + b) * 2))`, and misplaces
continuations. So it is given the script's outline, in which each word is replaced by its number.
"""

from dataclasses import dataclass

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from rlpatch.tools.check.shell.lexer import LexError, scan
from rlpatch.tools.check.shell.text import Text

_OPENERS = {"if", "then", "elif", "else", "while", "until", "do", "{", "!"}  # a command follows
_CLOSERS = {"fi", "done", "esac", "}"}
_HEADERS = {"for", "select", "case", "function"}  # a name follows
_BASH = Language(tree_sitter_bash.language())


class ShellSyntaxError(Exception):
    """Bash would refuse to parse the script."""

    def __init__(self, line: int, reason: str) -> None:
        super().__init__(f"line {line}: shell syntax error: {reason}")


@dataclass
class Input:
    """A command's here-document, and the file that the command writes to."""

    body: Text | None = None
    expands: bool = True
    file: Text | None = None


@dataclass(frozen=True)
class Tree:
    """The syntax tree of a script's outline, and the words that the outline's numbers refer to."""

    root: Node
    all_words: list[Text]
    inputs: dict[int, Input]  # by the number of the word that each follows

    def input_of(self, node: Node) -> Input | None:
        """Return the here-document and the output file of a command, if it has a redirection."""
        numbers = (int(name[1:]) for name in (node.text or b"").split() if name[1:].isdigit())
        return next((self.inputs[number] for number in numbers if number in self.inputs), None)

    def words(self, node: Node) -> list[Text]:
        """Return the script's words under a node, unexpanded."""
        names = (node.text or b"").split()
        return [self.all_words[int(name[1:])] for name in names if name[1:].isdigit()]


def parse(source: Text) -> Tree:
    """Return a script's tree. Raise `ShellSyntaxError` at its first mistake."""
    try:
        outline, words, inputs = _outline(source)
    except LexError as error:
        raise ShellSyntaxError(source.lines[error.offset], str(error)) from None
    tree = Tree(Parser(_BASH).parse(outline.chars.encode()).root_node, words, inputs)
    if mistake := _first_mistake(tree.root):
        unclosed = mistake.parent if mistake.is_missing and mistake.type in _CLOSERS else None
        start = min((unclosed or mistake).start_byte, len(outline.chars) - 1)
        first = outline.chars[start:].split()[:1]
        what = f"the `{first[0]}` here" if first and not first[0][1:].isdigit() else "this command"
        reason = f"`{mistake.type}` is missing" if mistake.is_missing else f"{what} is unfinished or out of place"
        raise ShellSyntaxError(outline.lines[start], reason)
    return tree


def _first_mistake(node: Node) -> Node | None:
    # The grammar takes a stray `fi` for the name of a command.
    if node.is_error or node.is_missing or (node.type == "word" and (node.text or b"").decode() in _CLOSERS | _OPENERS):
        return node
    return next(filter(None, map(_first_mistake, node.children)), None)


def _outline(source: Text) -> tuple[Text, list[Text], dict[int, Input]]:
    """Return the script with `w0`, `w1`... for its words and without its redirections, and then those two."""
    outline: list[Text] = []
    words: list[Text] = []
    inputs: dict[int, Input] = {}
    awaited: list[Input] = []
    starts_command, in_test, operator = True, False, ""
    for token in scan(source.chars):
        word = source[token.start : token.end]
        text = word.chars.replace("\\\n", "")
        before = [earlier.chars for earlier in outline[-2:]]
        if token.kind == "document":
            (awaited.pop(0) if awaited else Input()).body = word
            continue
        if operator and token.kind == "word":  # a redirection's target
            redirection = inputs.setdefault(len(words) - 1, Input())
            if operator in ("<<", "<<-"):
                redirection.expands = not {*text} & {*"'\"\\"}
                awaited.append(redirection)
            redirection.file, operator = word if operator == ">" else redirection.file, ""
            continue
        if operator:
            raise ShellSyntaxError(word.line, "a `<` or `>` has no file after it")
        if in_test and text == "\n":
            continue
        if token.kind == "redirect" and not in_test:
            operator = text
            if not starts_command or (before and before[-1] in {*_CLOSERS, ")"}):
                continue
            text, starts_command = ":", False
        elif token.kind == "operator" and not in_test:
            text, starts_command = {"|&": "|", ";&": ";;", ";;&": ";;"}.get(text, text), True
        elif text == "in" and len(before) == 2 and before[0] in _HEADERS:
            starts_command = before[0] == "case"
        elif starts_command and text in _OPENERS | _CLOSERS | _HEADERS:
            starts_command = text not in _HEADERS
        elif text in ("{", "do") and len(before) == 2 and before[0] in _HEADERS:
            text, starts_command = "; do" if text == "do" else text, True
        else:
            in_test = text != "]]" and (in_test or (starts_command and text == "[["))
            text, starts_command = f"w{len(words)}", text.startswith("((") or text == "]]"
            words.append(word)
        outline.append(Text.on(word.line, text))
    return Text.join([*outline, Text.on(source.lines[-1] if outline else 1, "\n")], " "), words, inputs
