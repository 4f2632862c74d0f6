from tests.examples.support import EXAMPLES, python


def test_the_projects_own_tests_pass():
    project = EXAMPLES / "django_chat"
    python("-m", "pytest", "-p", "no:cacheprovider", cwd=project, DJANGO_SECRET_KEY="for tests")
