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
    [ -z "$command" ] || kill -{{ "USR1" if saves else "TERM" }} "$command"
}
trap pass_on_warning USR1
trap 'warned=yes' TERM  # Slurm sends this one to the ranks itself

requeue() {
    # A job that was cancelled, or that Slurm is requeueing by itself, no longer counts as running.
    if [ "$(squeue --noheader --jobs="$SLURM_JOB_ID" --format=%A:%T | grep -c "^$SLURM_JOB_ID:RUNNING")" = 1 ]; then
        echo "Requeueing job $SLURM_JOB_ID: $1"
        scontrol requeue "$SLURM_JOB_ID"
    fi
    exit 75
}

cd {{ working_dir | quote }} || exit 1
{% if setup %}
{{ setup }}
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
if [ -n "$warned" ]{% if saves %} || [ -e "$run_dir/.stopped" ]{% endif %}; then
    requeue "it was asked to stop"
fi

# Crashes count against the newest checkpoint, so a run that makes progress keeps its retries.
newest=$(cd "$run_dir" && printf '%s\n' checkpoints/step-* teacher/checkpoints/step-* | cksum)
echo "$newest" >>"$crashes"
count=$(grep -cxF "$newest" "$crashes")
if [ "$count" -le "$retries" ]; then
    requeue "it failed with status $status; retry $count of $retries"
fi
echo "Giving up: job $SLURM_JOB_ID failed $count times with no progress, last with status $status"
exit "$status"
