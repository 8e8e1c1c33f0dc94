#!/usr/bin/env bash
# slurm_cluster.sh FOLDER COMMAND...: run the command beside a real Slurm cluster of two nodes.
# Start it as root in new network, host-name, mount and process namespaces: only loopback exists, and nothing outlives it.
set -euo pipefail
HERE=$1
shift
mkdir -p "$HERE/state"
hostname node1
ip link set lo up
ip address add 127.0.0.2/8 dev lo  # getaddrinfo answers nothing on a machine that has only 127.0.0.1
printf '127.0.0.1 localhost\n127.0.0.2 node1 node2\n' > "$HERE/hosts"
mount --bind "$HERE/hosts" /etc/hosts

mount -t tmpfs -o mode=755 tmpfs /run  # for sockets, whose paths must be short
mkdir /run/node1 /run/node2
head -c 128 /dev/urandom > /run/munge.key
chmod 400 /run/munge.key
munged --force --key-file=/run/munge.key --socket=/run/munge.socket --pid-file=/run/munge.pid \
    --log-file="$HERE/munge.log" --seed-file=/run/munge.seed

export SLURM_CONF="$HERE/slurm.conf"
echo CgroupPlugin=cgroup/v1 > "$HERE/cgroup.conf"
cat > "$SLURM_CONF" <<CONF
ClusterName=test
SlurmctldHost=node1
SlurmUser=root
AuthInfo=socket=/run/munge.socket
StateSaveLocation=$HERE/state
SlurmdSpoolDir=/run/%n
SlurmctldPidFile=/run/slurmctld.pid
SlurmdPidFile=/run/slurmd-%n.pid
SlurmctldLogFile=$HERE/slurmctld.log
SlurmdLogFile=$HERE/%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SlurmdParameters=config_overrides
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
DefMemPerNode=100
SchedulerParameters=batch_sched_delay=0,sched_interval=1
ReturnToService=2
NodeName=node1 CPUs=1 RealMemory=4000 Port=6821
NodeName=node2 CPUs=1 RealMemory=4000 Port=6822
PartitionName=all Nodes=node1,node2 Default=YES State=UP
CONF
slurmctld
slurmd -N node1
slurmd -N node2
"$@"
