#!/bin/bash
{% for directive in directives %}
#SBATCH {{ directive }}
{% endfor %}
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --kill-on-invalid-dep=yes
# {{ about }}
# The command goes on from what it last saved, so this script can be run any number of times.
# shellcheck disable=SC2016,SC2317  # a $ in a quoted path is text; the functions run from traps

run_dir={{ run_dir | quote }}
retries={{ retries }}
crashes={{ folder | quote }}/crashes-$SLURM_JOB_ID
warned=
command=
left_out=
{% if saves %}
log={{ folder | quote }}/{{ name }}-$SLURM_JOB_ID.log
logged=$(wc -c <"$log")
{% endif %}

pass_on_warning() {
    warned=yes
    [ -n "$command" ] || return
    kill -{{ "USR1" if saves else "TERM" }} "$command"
    # A job that reached its time limit could no longer requeue itself.
    (sleep {{ patience }} && kill -KILL "$command") &
}
trap pass_on_warning USR1
trap 'warned=yes' TERM  # Slurm sends this one to the ranks itself

# A busy or restarting controller must not end the chain.
patiently() {
    local try pause
    for try in $(seq 120); do
        "$@" && return
        pause=$((try < 15 ? 2 * try : 30))
        echo "$1 failed; trying again in $pause s" >&2
        sleep "$pause"
    done
    return 1
}

# A job that was cancelled, or that Slurm is requeueing by itself, is no longer running.
is_running() {
    local states
    states=$(patiently squeue --noheader --states=all --jobs="$SLURM_JOB_ID" --format=%A:%T)
    [ -z "$states" ] || grep -qx "$SLURM_JOB_ID:RUNNING" <<<"$states"
}

# A try that timed out may have worked, so each looks at the state again.
requeue_once() {
    # An array's last task has the id of the whole array.
    ! is_running || scontrol requeue "${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}"
}

requeue() {
    if is_running; then
        echo "Requeueing job $SLURM_JOB_ID: $1"
        patiently requeue_once
        # Only a pending job takes this, and Slurm gives this script its KillWait to say it.
        [ -z "$left_out" ] || patiently scontrol update JobId="$SLURM_JOB_ID" ExcNodeList="$left_out"
    fi
    exit 75
}
{% if saves %}

# Note the node of the first error: the one that a rank named or, if one was killed, that srun named.
note_failed_node() {
    local node failures={{ folder | quote }}/failed-nodes
    if [ -e "$run_dir/.blame" ]; then
        node=$(cat "$run_dir/.blame")
    else
        node=$(tail -c "+$((logged + 1))" "$log" | grep -m 1 '^srun: error: [^: ]*: task' |
            sed -n '/Exited with\|Terminated\|Out Of Memory/!s/^srun: error: \([^:]*\):.*/\1/p')
    fi
    [ -n "$node" ] || return
    echo "The first error was on $node"
    echo "$node" >>"$failures"
    [ "$(grep -cxF "$node" "$failures")" -ge 2 ] || return
    local before nodes
    before=$(patiently squeue --noheader --jobs="$SLURM_JOB_ID" --format=%x | sed 's/(null)//')
    nodes=$(patiently sinfo --noheader --Node --partition="$SLURM_JOB_PARTITION" --responding --format='%N %t' |
        grep -E ' (idle|mix|alloc|comp|resv|plnd)' | cut -d ' ' -f 1 | sort -u |
        grep -cvxF -f <(scontrol show hostnames "${before:+$before,}$node"))
    # Otherwise the job would wait for ever. Slurm's own test knows of GPU types, constraints and reservations.
    if [ "$nodes" -ge "$SLURM_JOB_NUM_NODES" ] && sbatch --test-only --exclude="${before:+$before,}$node" "$0"; then
        left_out=${before:+$before,}$node
        echo "Leaving out $node, which has failed twice"
    fi
}
{% endif %}

cd {{ working_dir | quote }} || exit 1
{% if setup %}
{{ setup }}
set +eu
{% endif %}

{% if saves %}
rm -f "$run_dir/.stopped" "$run_dir/.blame"
{% endif %}
[ -z "$warned" ] || requeue "it was warned before it began"
{{ command }} &
command=$!
# A trapped signal interrupts `wait`; the second one then gives the command's own status.
while kill -0 "$command" 2>/dev/null; do wait "$command"; done
wait "$command"
status=$?

[ "$status" -ne 0 ] || exit 0
{% if saves %}
if [ "$status" -eq 75 ] || [ -e "$run_dir/.stopped" ]; then
{% else %}
if [ -n "$warned" ]; then
{% endif %}
    requeue "it was asked to stop"
fi

is_running || exit 75
{% if saves %}
note_failed_node
{% endif %}

# Crashes count against the newest checkpoint, so a run that makes progress keeps its retries.
newest=$(cd "$run_dir" && printf '%s\n' checkpoints/step-* teacher/checkpoints/step-* | cksum)
echo "$newest" >>"$crashes"
count=$(grep -cxF "$newest" "$crashes")
if [ "$count" -le "$retries" ]; then
    requeue "it failed with status $status; retry $count of $retries"
fi
echo "Giving up: job $SLURM_JOB_ID failed $count times with no progress, last with status $status"
printf '{"time": %d, "event": "gave up", "cause": "job %d ({{ name }}) gave up; see its log"}\n' \
    "$(date +%s)" "$SLURM_JOB_ID" >>"$run_dir/events.jsonl"
exit "$status"
