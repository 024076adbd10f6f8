#!/bin/bash
# The suite runs this in the test's own folder, which is also $HOME.
set -euo pipefail
shopt -s nullglob
trap 'echo $? > ~/install-exit-status' EXIT

if ! program=$(command -v sardonyx); then
    echo "sardonyx is not on PATH: activate the environment that has it, then install this test again" >&2
    exit 1
fi

for archive in *.tar.gz; do
    tar --extract --file "$archive"
done

cat > run-perf <<SCRIPT
#!/bin/bash
$(printf %q "$program") perf "\$@" > "\$LOG_FILE" 2>&1
echo \$? > ~/test-exit-status
SCRIPT
chmod +x run-perf
