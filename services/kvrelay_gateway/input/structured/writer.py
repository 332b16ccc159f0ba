"""Writes the whole grammar of a reply, and proves that it compiles."""

import re
from collections.abc import Callable
from functools import partial

import msgspec
from llguidance.gbnf_to_lark import any_to_lark
from msgspec.structs import replace

from kvrelay.grammar import (
    GrammarError,
    control_tokens,
    grammar_tokenizer,
    new_matcher,
    raise_if_failed,
)
from kvrelay.tokenizer import TokenizerInfo
from kvrelay_gateway.formats.calls.format import ID, NAME, CallFormat, split_fields
from kvrelay_gateway.formats.families import CALL_FORMATS, REASONING_FORMATS
from kvrelay_gateway.formats.reasoning import Thinking
from kvrelay_gateway.input.structured.arguments import arguments
from kvrelay_gateway.input.structured.lark import Rules, either, json_value, quote, regex
from kvrelay_gateway.input.structured.schemas.rewriting import EnforceableSchema, without_grammar
from kvrelay_gateway.input.structured.sources import ANY_ARGUMENTS, Calls, GrammarSource, ToolSchema

BODY = "@body"  # the client's own constraint, which is a grammar of its own
NO_JSON_OBJECT = r"/\s*[^{\s](?s:.*)/"

Schemas = dict[str, EnforceableSchema]  # by the name of the tool


class ToolError(GrammarError):
    """A strict tool cannot be enforced."""


class GrammarWriter:
    def __init__(self, tokenizer: TokenizerInfo) -> None:
        self._tokenizer = grammar_tokenizer(tokenizer)
        self._new_rules: Callable[[], Rules] = partial(Rules, control_tokens(tokenizer))
        self._new_rules()  # which compiles its regex once, before any fork

    def write(self, source: GrammarSource) -> tuple[str, str | None]:
        """Returns the grammar, and its trigger if it is lazy. Raises GrammarError."""
        body = None if source.body is None else _body(source, source.body)
        tools = source.calls.tools if source.calls else ()
        try:
            grammar = self._compile(source, body, {x.name: _parameters(x) for x in tools})
        except (GrammarError, AttributeError, TypeError):  # the last two for a malformed schema
            # Only now is each tool tried alone, since that takes several times as long.
            schemas = {each.name: self._tried_alone(source, each) for each in tools}
            grammar = self._compile(source, body, schemas)
        if not (source.is_lazy and source.calls):
            return grammar, None
        format = CALL_FORMATS[source.calls.format]
        return grammar, format.trigger or re.escape(format.opener.strip())

    def _tried_alone(self, source: GrammarSource, tool: ToolSchema) -> EnforceableSchema:
        try:
            schema = _parameters(tool)
            schema.check()
            self._compile(replace(source, body=None), None, {tool.name: schema})
        except GrammarError as error:
            if tool.is_strict:
                raise ToolError(f"{tool.name}: {error}") from error
            return _parameters(replace(tool, parameters=ANY_ARGUMENTS))
        return schema

    def _compile(self, source: GrammarSource, body: str | None, schemas: Schemas) -> str:
        rules = self._new_rules()
        start = _lazy_start(rules, source, schemas) or _start(rules, source, schemas)
        grammars = [] if start == BODY else [{"lark_grammar": rules.grammar(start)}]
        grammars += [] if body is None else [{"name": "body", "lark_grammar": body}]
        grammar = msgspec.json.encode({"grammars": grammars}).decode()
        try:
            matcher = new_matcher(self._tokenizer, grammar)
            matcher.compute_bitmask()  # some grammars compile, and then allow nothing
            raise_if_failed(matcher)
        except GrammarError as error:
            if body is not None and not source.is_json:
                raise
            raise GrammarError(without_grammar(str(error))) from error
        return grammar


def _body(source: GrammarSource, text: str) -> str:
    if source.is_json:
        schema = EnforceableSchema(msgspec.json.decode(text), is_strict=True)
        schema.check()
        return f"start: {json_value(schema.whole(), source.whitespace_pattern)}"
    try:
        return any_to_lark(text)
    except Exception as error:  # the converter raises plain ones
        problem = f"it is neither Lark, with a start rule, nor GBNF: {error}"
        raise GrammarError(problem[:500]) from error


def _parameters(tool: ToolSchema) -> EnforceableSchema:
    return EnforceableSchema(msgspec.json.decode(tool.parameters), is_strict=tool.is_strict)


def _start(rules: Rules, source: GrammarSource, schemas: Schemas) -> str:
    """Returns the whole reply: any reasoning, and then the calls, `BODY` or free text."""
    reasoning, calls = REASONING_FORMATS[source.reasoning], source.calls
    answer = None
    if source.body is not None:
        answer = f"{rules.literal(reasoning.before_answer)} {BODY}".strip()
    if calls:
        format = CALL_FORMATS[calls.format]
        opening = rules.literal(format.opener + format.intro)
        text = answer or (None if calls.is_required else NO_JSON_OBJECT)
        answer = either(text, f"{opening} {_calls(rules, calls, schemas, calls.is_parallel)}")
    if source.thinking is Thinking.NO:
        return str(answer)
    after = rules.literal(reasoning.after_thought) or r"/\n{1,2}/?"
    thought = f"{rules.through(reasoning.closer)} {after}"
    if source.thinking is Thinking.MAY:
        thought = f"({rules.literal(reasoning.opener)} {thought})?"
    return f"{thought} {answer}"


def _lazy_start(rules: Rules, source: GrammarSource, schemas: Schemas) -> str | None:
    """Returns what follows an opener. Where each call has its own, that is one call."""
    if not (source.is_lazy and (calls := source.calls)):
        return None
    format = CALL_FORMATS[calls.format]
    has_several = calls.is_parallel and not (format.opener and not format.closer)
    intro = rules.literal(format.intro)
    if format.intro.isspace():  # the token that ends the opener may go straight on to the head
        intro += "?"
    return f"{intro} {_calls(rules, calls, schemas, has_several)}"


def _calls(rules: Rules, calls: Calls, schemas: Schemas, has_several: bool) -> str:
    format = CALL_FORMATS[calls.format]
    functions = []
    for name, schema in schemas.items():
        head = _spelled(rules, format, format.heads, name)
        functions.append(f"{head} {arguments(rules, format.arguments, schema)}")
    call = rules.rule(f"{either(*functions)} {_spelled(rules, format, format.tails)}")
    more = ""
    if has_several and format.separator is not None:
        more = f"({rules.literal(format.separator)} {call})*"
    return f"{call} {more} {rules.literal(format.closer)}"


def _spelled(rules: Rules, format: CallFormat, patterns: tuple[str, ...], name: str = "") -> str:
    """A name is never a control token, whatever it spells."""
    fields = {NAME: quote(name), ID: regex(format.id_pattern)}
    spellings = (
        " ".join(fields.get(part) or rules.literal(part) for part in split_fields(each))
        for each in patterns
    )
    return either(*filter(None, spellings)) or ""
