# shellcheck shell=dash disable=SC3045
# Serves one connection to a host's command port.
# In: a script, a NUL byte, then the script's input. Out: "STATUS OUT_BYTES ERR_BYTES", then both.
IFS= read -r -d '' script || exit
files=$AGENT_DIR/$$
(eval "$script") >"$files.out" 2>"$files.err"
status=$?
# shellcheck disable=SC2046
echo "$status" $(stat -c %s "$files.out" "$files.err")
cat "$files.out" "$files.err"
rm "$files.out" "$files.err"
