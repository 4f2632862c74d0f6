from chat import views
from django.contrib.auth.views import LoginView
from django.urls import path

urlpatterns = [
    path("", views.inbox, name="inbox"),
    path("with/<int:peer_id>/", views.thread, name="thread"),
    path("with/<int:peer_id>/send/", views.send, name="send"),
    path("with/<int:peer_id>/read/<int:seq>/", views.mark_read, name="mark_read"),
    path("accounts/login/", LoginView.as_view()),
]
