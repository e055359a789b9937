"""Readers as the store, checkpoints and the command line see them."""

from shmres._core.base.transfer import Sink, Source
from shmres.reader.files import check_survey, file_encodings, find_again
from shmres.reader.reader import FixedLengthRecordReader as Reader
from shmres.reader.state import Position
from shmres.store import arguments
from shmres.store.kind import Kind
from shmres.store.line import Line, Reading
from shmres.store.spec import Settings
from shmres.wording import counted


class ReaderKind(Kind[Reader]):
    type_name = "N10tensorflow15ReaderInterfaceE"
    type_hash = 0xBA7F2CEC59D4098F
    required = ("files", "encoding", "record_bytes", "header_bytes", "footer_bytes", "hop_bytes")
    holds_data = True

    def check_spec(self, resource: Reader, attributes: Settings, details: Settings) -> Settings:
        checked = arguments.call_with(resource._declare, attributes)
        checked["encoding"] = tuple(
            file_encodings(resource._label, (file,), encoding)[0]
            for file, encoding in zip(checked["files"], attributes["encoding"], strict=True)
        )
        check_survey(details, len(checked["files"]))
        return checked

    def save(self, resource: Reader, sink: Sink, timeout: float | None) -> Settings:
        return resource._spec.details | {"position": resource._position()}

    def check_saved(
        self, resource: Reader, attributes: Settings, state: Settings
    ) -> tuple[Settings, Settings]:
        checked = self.check_spec(resource, attributes, state)
        return checked, find_again(resource._label, checked["files"], state)

    def load(self, resource: Reader, source: Source, state: Settings) -> None:
        resource._move_to(Position.checked(state["position"]), None)

    def line(self, reading: Reading) -> Line:
        stats = reading.stats
        fill = f"{stats['files_completed']:,}/{counted(stats['files'], 'file')}"
        return Line(fill, out_per_second=reading.rate("records_produced"))


ReaderKind.define(Reader)
