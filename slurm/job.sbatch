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

pass_on_warning() {
    warned=yes
    [ -n "$command" ] || return
    kill -{{ "USR1" if saves else "TERM" }} "$command"
    # A job that reached its time limit could no longer requeue itself.
    (sleep {{ patience }} && kill -KILL "$command") &
}
trap pass_on_warning USR1
trap 'warned=yes' TERM  # Slurm sends this one to the ranks itself

# A job that was cancelled, or that Slurm is requeueing by itself, is no longer running.
state() {
    squeue --noheader --jobs="$SLURM_JOB_ID" --format=%A:%T | sed -n "s/^$SLURM_JOB_ID://p"
}

requeue() {
    if [ "$(state)" = RUNNING ]; then
        echo "Requeueing job $SLURM_JOB_ID: $1"
        # An array's last task has the id of the whole array.
        scontrol requeue "${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}"
    fi
    exit 75
}

cd {{ working_dir | quote }} || exit 1
{% if setup %}
{{ setup }}
set +eu
{% endif %}

{% if saves %}
rm -f "$run_dir/.stopped"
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

[ "$(state)" = RUNNING ] || exit 75

# Crashes count against the newest checkpoint, so a run that makes progress keeps its retries.
newest=$(cd "$run_dir" && printf '%s\n' checkpoints/step-* teacher/checkpoints/step-* | cksum)
echo "$newest" >>"$crashes"
count=$(grep -cxF "$newest" "$crashes")
if [ "$count" -le "$retries" ]; then
    requeue "it failed with status $status; retry $count of $retries"
fi
echo "Giving up: job $SLURM_JOB_ID failed $count times with no progress, last with status $status"
exit "$status"
