"""One conversation of `turnout chat`: reads the user's messages, and prints the replies."""

import asyncio
import io
import logging
import sys
import time
from collections.abc import Callable

from turnout.cli.chat_client import ChatClient, ChatError, Json, Reply
from turnout.cli.reply_printer import ReplyPrinter, warn_of_tool_calls
from turnout.validation import escape_controls

_PROMPT = "> "
_EXIT_COMMANDS = ("/exit", "/quit", "/bye")
_HELP = """\
/clear     start a new conversation
/forget    drop the older half of the conversation
/exit      leave, as Ctrl-D does
Ctrl-C     stop the reply
Alt-Enter  start a new line in the message"""
logger = logging.getLogger(__name__)


class ChatSession:
    """Keeps the conversation, and sends all of it with each new message.

    Only the user shortens it: a message that does not fit in the context is refused.
    """

    def __init__(
        self,
        client: ChatClient,
        runner: asyncio.Runner,
        fields: Json,
        *,
        system_prompt: str | None = None,
        shows_stats: bool = False,
        check_engine: Callable[[], None] = lambda: None,
    ) -> None:
        """`fields` go in every request. `check_engine` raises if no reply can come any more."""
        self._client = client
        self._runner = runner
        self._fields = fields
        self._system_prompt = system_prompt
        self._shows_stats = shows_stats
        self._check_engine = check_engine
        self._turns: list[tuple[str, str]] = []  # each message with its reply

    def run_interactive(self) -> None:
        """Chats with the user at a terminal, until Ctrl-D."""
        _enable_line_editing()
        name = escape_controls(self._fields["model"])
        _tell(f"Chatting with {name}. /help lists the commands, and Ctrl-D leaves.")
        while True:
            try:
                line = _read_from_terminal()
                if line.strip() in _EXIT_COMMANDS:
                    return
                self._handle(line)
            except KeyboardInterrupt:  # which stops the reply, or discards the line as in a shell
                _tell("")
            except EOFError:
                _tell("")
                return

    def run_piped(self) -> bool:
        """Takes each line of standard input as a message. Returns whether all were answered."""
        if isinstance(sys.stdin, io.TextIOWrapper):
            sys.stdin.reconfigure(encoding="utf-8-sig", errors="surrogateescape", newline=None)
        all_answered = True
        for line in sys.stdin:
            if line.strip() in _EXIT_COMMANDS:
                break
            all_answered &= self._handle(line.removesuffix("\n"))
        return all_answered

    def ask(self, message: str) -> None:
        """Prints the reply to a message, or raises ChatError.

        An answer that Ctrl-C or a failure cuts short stays in the conversation, as it was shown.
        """
        try:
            message.encode()
        except UnicodeEncodeError:
            raise ChatError("the message is not UTF-8 text") from None
        fields = self._fields | {"messages": self._messages(message)}
        printer = ReplyPrinter(reasoning_heading="Thinking: ")
        reply = Reply()
        try:
            self._runner.run(self._client.stream(fields, reply, printer.write))
        finally:
            if reply.text or reply.finish_reason:
                self._turns.append((message, reply.text))
            if reply.first_token_time or reply.finish_reason:
                printer.finish()
        warn_of_tool_calls(reply.tool_calls.values())
        if reply.finish_reason == "length":
            logger.warning("the reply was cut off by its limit on tokens, or by a full context")
        if self._shows_stats:
            _tell(_stats(reply))

    def _handle(self, line: str) -> bool:
        """Runs a command or sends a message, and returns whether that went well."""
        match line.strip():
            case "":
                pass
            case "/help":
                _tell(_HELP)
            case "/clear":
                self._forget(len(self._turns))
            case "/forget":
                self._forget((len(self._turns) + 1) // 2)
            case _:
                return self._try_ask(line)
        return True

    def _try_ask(self, message: str) -> bool:
        try:
            self.ask(message)
        except ChatError as error:
            self._check_engine()
            hint = ""
            if error.code == "context_length_exceeded" and self._turns:
                hint = "; /forget or /clear makes room, and then you can send the message again"
            logger.error("%s%s", error, hint)
            return False
        return True

    def _forget(self, num_turns: int) -> None:
        _tell(f"Forgot {num_turns} of {len(self._turns)} turns.")
        del self._turns[:num_turns]

    def _messages(self, new_message: str) -> list[Json]:
        messages = []
        if self._system_prompt is not None:
            messages.append({"role": "system", "content": self._system_prompt})
        for message, answer in self._turns:
            messages.append({"role": "user", "content": message})
            messages.append({"role": "assistant", "content": answer})
        messages.append({"role": "user", "content": new_message})
        return messages


def _enable_line_editing() -> None:
    """Gives `input` editing keys and a history, where Python was built with readline."""
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="surrogateescape")
    try:
        import readline
    except ImportError:
        return
    if "libedit" not in (readline.__doc__ or ""):  # whose settings have another syntax
        readline.parse_and_bind("set enable-bracketed-paste on")  # pasted lines are one message
        readline.parse_and_bind(r'"\e\C-m": "\C-v\C-j"')  # Alt-Enter


def _read_from_terminal() -> str:
    if sys.stdout.isatty():
        return input(_PROMPT)
    print(_PROMPT, end="", file=sys.stderr, flush=True)  # so that only replies are redirected
    return input()


def _stats(reply: Reply) -> str:
    """Returns the time to the first token, and the rate of tokens over the whole request."""
    end_time = time.perf_counter()
    seconds = end_time - reply.start_time
    ttft = (reply.first_token_time or end_time) - reply.start_time
    text = f"TTFT {ttft * 1000:,.0f} ms"
    if reply.num_tokens:
        rate = reply.num_tokens / seconds
        text += f"; {reply.num_tokens:,} tokens in {seconds:.2f} s, {rate:,.1f} tokens/s"
    return text


def _tell(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
