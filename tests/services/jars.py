"""Java, and the jars of Apache Cassandra and Apache Kafka, which Maven fetches."""

import fcntl
import functools
import os
import re
import shutil
import subprocess
from pathlib import Path

HOME = Path(__file__).parents[2] / ".services"

_ARTIFACTS = {
    "cassandra": ["org.apache.cassandra:cassandra-all:5.0.9"],
    # Kafka's jars bring no logging backend, and would fail in silence.
    "kafka": ["org.apache.kafka:kafka_2.13:4.1.2", "org.slf4j:slf4j-simple:1.7.36"],
}
_COPY = "org.apache.maven.plugins:maven-dependency-plugin:3.8.1:copy-dependencies"
_POM = """<project>
  <modelVersion>4.0.0</modelVersion>
  <groupId>qim</groupId><artifactId>service</artifactId><version>1</version>
  <dependencies>{}</dependencies>
</project>"""
_DEPENDENCY = (
    "<dependency><groupId>{}</groupId><artifactId>{}</artifactId><version>{}</version></dependency>"
)
_JDK = 17  # the only one that both Cassandra 5.0 and Kafka 4 run on


@functools.cache
def java():
    return _find_java() or _install() or _find_java() or _give_up()


def library(name):
    """The directory of a server's jars."""
    directory = HOME / "jars" / _ARTIFACTS[name][0].split(":", 1)[1].replace(":", "-")
    directory.mkdir(parents=True, exist_ok=True)
    with (directory / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (directory / "lib").exists():
            _fetch(_ARTIFACTS[name], directory)
    return directory / "lib"


def _fetch(artifacts, directory):
    dependencies = "".join(_DEPENDENCY.format(*each.split(":")) for each in artifacts)
    (directory / "pom.xml").write_text(_POM.format(dependencies))
    environment = os.environ | {"JAVA_HOME": str(Path(java()).resolve().parents[1])}
    maven = _find_maven() or _install() or _find_maven() or _give_up()
    options = "-B", "-q", "-DincludeScope=runtime", "-DoutputDirectory=partial"
    subprocess.run([maven, _COPY, *options], cwd=directory, env=environment, check=True)
    (directory / "partial").rename(directory / "lib")


def _find_java():
    homes = [*Path("/usr/lib/jvm").glob("*"), HOME / "jdk/lib/jvm", os.environ.get("JAVA_HOME")]
    for program in (shutil.which("java"), *(f"{home}/bin/java" for home in homes if home)):
        if program and os.access(program, os.X_OK):
            said = subprocess.run([program, "-version"], capture_output=True, text=True).stderr
            if re.search(rf'version "{_JDK}\b', said):
                return program
    return None


def _find_maven():
    return shutil.which("mvn") or shutil.which("mvn", path=HOME / "jdk/bin")


def _install():
    if shutil.which("apt-get"):
        apt = ["apt-get"] if os.geteuid() == 0 else ["sudo", "apt-get"]
        packages = f"openjdk-{_JDK}-jdk-headless", "maven"
        subprocess.run([*apt, "update", "-qq"], check=False)
        if not subprocess.run([*apt, "install", "-y", "-qq", *packages], check=False).returncode:
            return
    if shutil.which("micromamba"):
        create = "micromamba", "create", "-y", "-q", "-c", "conda-forge", "-p", HOME / "jdk"
        subprocess.run([*create, f"openjdk={_JDK}", "maven"], check=True)


def _give_up():
    raise SystemExit(f"Cassandra and Kafka need JDK {_JDK} and Maven. Install them, and try again.")
