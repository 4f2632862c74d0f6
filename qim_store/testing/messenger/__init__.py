"""Tests of the messenger: a module for each guarantee, and for each part of the API."""

from qim_store.testing.messenger.bad_input import BadInputSuite
from qim_store.testing.messenger.changes import ChangesSuite
from qim_store.testing.messenger.cursors import CursorSuite
from qim_store.testing.messenger.damage import DamageSuite
from qim_store.testing.messenger.delivery import DeliverySuite
from qim_store.testing.messenger.groups import GroupSuite
from qim_store.testing.messenger.handles import HandleSuite
from qim_store.testing.messenger.ids import IdSuite
from qim_store.testing.messenger.inbox import InboxSuite
from qim_store.testing.messenger.lanes import LaneSuite
from qim_store.testing.messenger.limits import LimitSuite
from qim_store.testing.messenger.machine import ModelSuite
from qim_store.testing.messenger.mentions import MentionOnlySuite
from qim_store.testing.messenger.ordering import OrderSuite
from qim_store.testing.messenger.paging import PagingSuite
from qim_store.testing.messenger.results import ResultSuite
from qim_store.testing.messenger.retention import RetentionSuite
from qim_store.testing.messenger.retries import RetrySuite
from qim_store.testing.messenger.revisions import RevisionSuite
from qim_store.testing.messenger.sending import SendingSuite
from qim_store.testing.messenger.statistics import StatsSuite
from qim_store.testing.messenger.tenants import TenantSuite
from qim_store.testing.messenger.unread import UnreadSuite
from qim_store.testing.messenger.visibility import VisibilitySuite
from qim_store.testing.messenger.waiting import WaitingSuite


class MessengerSuites(
    DeliverySuite,
    RetrySuite,
    OrderSuite,
    CursorSuite,
    LaneSuite,
    UnreadSuite,
    VisibilitySuite,
    RevisionSuite,
    DamageSuite,
    TenantSuite,
    IdSuite,
    SendingSuite,
    PagingSuite,
    GroupSuite,
    MentionOnlySuite,
    InboxSuite,
    ChangesSuite,
    RetentionSuite,
    WaitingSuite,
    ResultSuite,
    LimitSuite,
    BadInputSuite,
    HandleSuite,
    StatsSuite,
    ModelSuite,
):
    pass
