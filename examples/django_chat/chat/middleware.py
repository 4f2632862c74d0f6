import logging

from django.http import HttpResponse
from django.utils.deprecation import MiddlewareMixin

from qim_store import QimError

STATUSES = {
    "INVALID_ARGUMENT": 400,
    "CURSOR_INVALID": 400,
    "PERMISSION_DENIED": 403,
    "NOT_FOUND": 404,
    "CONFLICT": 409,
    "PAYLOAD_TOO_LARGE": 413,
}
log = logging.getLogger(__name__)


class StoreErrors(MiddlewareMixin):
    def process_exception(self, request, error):
        if not isinstance(error, QimError):
            return None
        if error.code in STATUSES:
            return HttpResponse(str(error), "text/plain", status=STATUSES[error.code])
        log.error("the chat store failed", exc_info=error)  # not for clients: it may name servers
        return HttpResponse(error.code, "text/plain", status=503 if error.retryable else 500)
