#!/bin/bash
# Boots the lab. This is process 1 of the head, in new namespaces: lab.py starts it in the lab's
# folder, with the other hosts' names as arguments. When its input ends, the kernel ends the lab.
set -euo pipefail
here=$(dirname "$0")
folder=$PWD

cover() { cat >"etc/$1" && mount --bind "etc/$1" "/etc/$1"; }

write_system_files() {
    mkdir -p etc home pids logs
    mount -t tmpfs tmpfs /run
    mkdir /run/{sshd,munge,lab,outside}
    mount --bind /proc /run/outside
    mount -t proc proc /proc
    {
        echo '127.0.0.1 localhost'
        echo '10.77.0.1 head'
        for host; do echo "10.77.0.$((10 + ${host#n})) $host"; done
        echo '10.77.0.11 n1-alias'
        echo '10.77.0.99 absent'
    } | cover hosts
    sed 's/^hosts:.*/hosts: files/' /etc/nsswitch.conf | cover nsswitch.conf
    echo 'nameserver 127.0.0.1' | cover resolv.conf
    # With another home, neither ssh nor a remote shell reads the real root's files.
    sed "s|^root:.*|root:x:0:0:root:$folder/home:/bin/bash|" /etc/passwd | cover passwd
}

write_ssh_files() {
    mkdir ssh
    for key in host first second; do ssh-keygen -q -N '' -t ed25519 -f ssh/$key; done
    for key in first second; do
        echo "environment=\"LAB_IDENTITY=$key\" $(cat ssh/$key.pub)"
    done >ssh/authorized_keys
    echo "* $(cat ssh/host.pub)" >ssh/ssh_known_hosts
    cp "$here"/ssh_config "$here"/sshd_config ssh
    mount --bind ssh /etc/ssh
}

start_slurm() {
    mkdir slurm
    cp "$here"/{slurm,gres,cgroup}.conf slurm
    mount --bind slurm /etc/slurm
    mkdir /run/lab/{state,logs}
    mount --bind logs /run/lab/logs
    for gpu in 0 1 2 3; do mknod /run/lab/nvidia$gpu c 1 3; done
    mungekey --create --keyfile /run/lab/munge.key
    munged --force --key-file /run/lab/munge.key --seed-file /run/lab/munge.seed \
        --log-file "$folder/logs/munged.log"
}

# Plugs a network namespace into the switch. docker0 comes first, and leads nowhere.
plug() {
    local host=$1 address=$2
    ip -n "$host" -batch - <<END
link set lo up
link add docker0 type bridge
address add 172.17.0.1/16 dev docker0
link set docker0 up
link add eth0 type veth peer name to-$host netns switch
address add $address/24 dev eth0
link set eth0 up
END
    ip -n switch link set "to-$host" master bridge0 up
}

become() {
    local host=$1 pid
    hostname "$host"
    mount -t tmpfs tmpfs /dev/shm
    # UCX and others take hosts with one boot id for one machine, and bypass the network.
    cat /proc/sys/kernel/random/uuid >"/run/lab/boot_id.$host"
    mount --bind "/run/lab/boot_id.$host" /proc/sys/kernel/random/boot_id
    /usr/sbin/sshd -E "$PWD/logs/sshd-$host.log"
    case $host in
        head) slurmctld -c ;;
        n[1-4]) slurmd -N "$host" ;;
    esac
    read -r pid _ </run/outside/self/stat
    echo "$pid" >"pids/$host"
}
export -f become

write_system_files "$@"
write_ssh_files
start_slurm
mount -t sysfs sysfs /sys
ip netns add switch
ip -n switch link add bridge0 up type bridge
ip netns attach head 1
plug head 10.77.0.1
for host; do
    ip netns add "$host"
    plug "$host" "10.77.0.$((10 + ${host#n}))"
done
become head
for host; do
    # A shell ignores SIGINT in its background jobs, and all their descendants would.
    env --default-signal ip netns exec "$host" unshare --pid --fork --mount-proc --uts --ipc \
        bash -ec 'become "$0"; sleep infinity & wait' "$host" &
done
while read -r _; do :; done
