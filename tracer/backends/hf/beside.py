"""For a backend whose model is a file that an exporter wrote, with the tokenizer or image processor beside it."""

from tracer.backends.hf.processor import brings_processor, processor_for
from tracer.data.raw import Processor
from tracer.execution.backend import Backend


class ProcessorBeside(Backend):
    def processor(self) -> Processor:
        return processor_for(self.opener.request)

    @property
    def has_processor(self) -> bool:
        return brings_processor(self.opener.request)
