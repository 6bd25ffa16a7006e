"""Has the GPU pick a step's tokens: fills in TsNextToken's arguments, and reads its results."""

from onnx_ops.generation.engine import Picks
from onnx_ops.generation.frame import MOST_LOGPROBS, Frame
from onnx_ops.generation.request import Request
from onnx_ops.generation.sampling import in_order, token_counts
from onnx_ops.generation.scheduler import Step
from onnx_ops.passes.decode_step import CONTROLS, DRAWS, LOGPROBS, NEXT_TOKEN
from onnx_ops.runtime.memory import Memory


class Picker:
    """For steps of up to `rows` requests."""

    def __init__(self, memory: Memory, rows: int, vocabulary: int) -> None:
        self._memory, self._rows, self._vocabulary = memory, rows, vocabulary
        self.counts = memory.block(4 * rows * vocabulary)
        self._count_rows: dict[Request, int] = {}
        self._used = 0
        self._for_the_host: list[int] = []
        self._logprobs: dict[int, int] = {}  # how many each row wants

    def ask(self, frame: Frame, step: Step) -> None:
        draws, controls = frame.arrays[DRAWS], frame.arrays[CONTROLS]
        draws.fill(0)  # which is greedy, and changes no count
        controls.fill(0)
        self._used, self._for_the_host, self._logprobs = len(step), [], {}
        for row, (request, count) in enumerate(step):
            call, sampling = request.call, request.call.sampling
            if call.is_plain or request.computed + count < len(request.tokens):
                continue
            if call.logits_processor is not None or (call.logprobs or 0) > MOST_LOGPROBS:
                self._for_the_host.append(row)
                continue
            if sampling.temperature:
                draws[row] = sampling.draw(request.uniform())
            if call.logprobs is not None:
                self._logprobs[row] = 1 + min(call.logprobs, self._vocabulary)
            counts_row = 1 + self._counts_row(request, step) if sampling.penalises else 0
            wanted = self._logprobs.get(row, 0)
            controls[row] = sampling.min_p or 0, *sampling.penalties, counts_row, wanted

    def picks(self, frame: Frame) -> Picks:
        """Where a logit is not finite the GPU picks -1, and the host then says what is wrong."""
        tokens, pairs = frame.arrays[NEXT_TOKEN][: self._used].tolist(), frame.arrays[LOGPROBS]
        for row in self._for_the_host:
            tokens[row] = -1
        wanted = self._logprobs.items()
        return tokens, {row: in_order(pairs[row, :count].tolist()) for row, count in wanted}

    @property
    def needs_the_host(self) -> bool:
        return bool(self._for_the_host)

    def ask_again(self, frame: Frame, step: Step) -> None:
        """For the step after the one that runs. The frame is a copy of that one's."""
        for row, (request, _) in enumerate(step):
            if request.call.sampling.temperature:
                frame.arrays[DRAWS][row, 3] = request.uniform(ahead=1)

    def _counts_row(self, request: Request, step: Step) -> int:
        """Its counts are uploaded once, and the GPU keeps them up to date."""
        rows = self._count_rows
        if request not in rows:
            row = len(rows)
            if row == self._rows:
                present = {other for other, _ in step}
                row = rows.pop(next(other for other in rows if other not in present))
            counts = token_counts(request.tokens, request.prompt_length, self._vocabulary)
            address = self.counts.address + row * counts.nbytes
            self._memory.copy(address, counts.ctypes.data, counts.nbytes)
            rows[request] = row
        return rows[request]
