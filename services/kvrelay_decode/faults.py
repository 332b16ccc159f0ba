"""What can go wrong with one request, and must harm no other."""

from kvrelay.protocol.messages import Update

NOT_FINITE = (
    "the model's output is NaN or infinite; its checkpoint is damaged, or needs a wider --dtype"
)


class RequestFault(Exception):
    """`field` names the part of the request that is to blame, if the client is."""

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field

    def update(self, id: int) -> Update:
        return Update(id, error=str(self), error_field=self.field)
