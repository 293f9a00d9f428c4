# The command of the storage Redis's container. It reads REDIS_PASSWORD, REDIS_PORT, MAX_MEMORY_BYTES and DATA_DIR.
# The kubelet replaces two dollar signs with one, so this script has no such pair.
cd "$DATA_DIR" || exit 1
export REDISCLI_AUTH="$REDIS_PASSWORD"

# A power cut can damage the last transaction, which was never acknowledged. Earlier damage stops Redis.
aof=appendonlydir/$(awk '/ type i/ { name = $2 } END { print name }' appendonlydir/*.manifest 2>/dev/null)
if [ -f "$aof" ] && ! report=$(redis-check-aof "$aof"); then
  valid_bytes=$(echo "$report" | sed -n 's/.*ok_up_to=\([0-9]*\),.*/\1/p')
  if [ -n "$valid_bytes" ] && tail -c "+$((valid_bytes + 16))" "$aof" | tr -d '\000' | grep -aq '^MULTI.$'; then
    echo "$aof is damaged at byte $valid_bytes, and later writes follow. Restore it, or run redis-check-aof --fix."
    exit 1
  fi
  echo y | redis-check-aof --fix "$aof"
fi

# Under `appendfsync always` a failed write ends Redis. So with less than 256 MiB or an eighth of the volume
# free, it runs under `everysec`, and a maxmemory of one byte refuses everything but reads and deletions.
print_settings() {
  if stat -f -c '%a %b %S' . | awk '{ exit !($1 * $3 > 268435456 || $1 > $2 / 8) }'; then
    printf '%s\n' 'appendfsync always' "maxmemory $MAX_MEMORY_BYTES"
  else
    printf '%s\n' 'maxmemory 1' 'appendfsync everysec'
  fi
}

read -r redis_pid _ </proc/self/stat
while sleep 1 && kill -0 "$redis_pid"; do
  print_settings | sed 's/^/CONFIG SET /' | redis-cli -p "$REDIS_PORT"
done >/dev/null 2>&1 &

# Standard input keeps the password out of the process list.
exec redis-server - <<END
port $REDIS_PORT
requirepass "$REDIS_PASSWORD"
appendonly yes
save ""
maxmemory-policy noeviction
auto-aof-rewrite-percentage 50
`print_settings`
END
