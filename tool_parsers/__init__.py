"""Model output in, events out: tool calls and reasoning in every format, and their grammars."""

from tool_parsers.events import Arguments as Arguments
from tool_parsers.events import CallEnd as CallEnd
from tool_parsers.events import CallStart as CallStart
from tool_parsers.events import Event as Event
from tool_parsers.events import Reasoning as Reasoning
from tool_parsers.events import Text as Text
from tool_parsers.grammar import output_grammar as output_grammar
from tool_parsers.parser import OutputParser as OutputParser
from tool_parsers.parser import needs_parser as needs_parser
from tool_parsers.syntax import Syntax as Syntax
from tool_parsers.syntax import choose_syntax as choose_syntax
from tool_parsers.tools import Tool as Tool

__all__: list[str] = []
