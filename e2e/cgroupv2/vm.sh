#!/usr/bin/env bash
# Runs a command as root in a virtual machine that mounts only cgroup v2, and exits as it does.
# The machine boots Debian's kernel, has no network, and sees this one's files but cannot change them.
set -euo pipefail

PATH=$PATH:/usr/sbin:/sbin
for program in qemu-system-x86_64 modprobe cpio mkfs.ext4 apt-get; do
  command -v $program >/dev/null || {
    echo "$program is missing. This needs Debian on x86-64, and: apt-get install qemu-system-x86 kmod cpio e2fsprogs" >&2
    exit 1
  }
done

debian=${XDG_CACHE_HOME:-$HOME/.cache}/gpuslice/vm
if [ ! -e "$debian/.complete" ]; then
  echo "· unpacking Debian's kernel and busybox (once)"
  rm -rf "$debian" && mkdir -p "$debian"
  (
    cd "$debian"
    apt-get download -qq busybox-static "$(apt-cache depends linux-image-amd64 | awk '/Depends: linux-image/ { print $2 }')"
    for package in *.deb; do dpkg-deb --extract "$package" . && rm "$package"; done
    [ -e lib ] || ln -s usr/lib lib
    depmod --basedir . "$(ls lib/modules)"
    touch .complete
  )
fi
release=$(ls "$debian/lib/modules")

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir "$work/initrd"
cp "$(find "$debian" -type f -path '*/bin/busybox')" "$work/initrd/"
modprobe --dirname "$debian" --set-version "$release" --show-depends --all virtio_pci virtio_blk 9pnet_virtio 9p crc32c_generic ext4 overlay fuse bridge veth |
  awk '$1 == "insmod" && !seen[$2]++ { print $2 }' | while read -r module; do
  cp "$module" "$work/initrd/"
  basename "$module"
done >"$work/initrd/modules"
printf 'export HOME=%q XDG_CACHE_HOME=%q PATH=%q K8S_VERSION=%q TMPDIR=/var/tmp; cd %q && %s\n' \
  "$HOME" "${XDG_CACHE_HOME:-}" "$PATH" "${K8S_VERSION:-}" "$PWD" "$(printf '%q ' "$@")" >"$work/initrd/command"

cat >"$work/initrd/init" <<'INIT'
#!/busybox sh
set -e
/busybox mkdir -p /bin /dev /proc /host /disk /new
/busybox mount -t proc proc /proc
/busybox --install -s /bin
mount -t devtmpfs devtmpfs /dev
for module in $(cat /modules); do insmod "/$module" || true; done
mount -t 9p -o ro,trans=virtio,cache=loose,msize=512000 host /host
mount -t ext4 /dev/vda /disk
mkdir /disk/upper /disk/work /disk/tmp
mount -t overlay -o lowerdir=/host,upperdir=/disk/upper,workdir=/disk/work overlay /new
# An overlay cannot hold the upper layer of another, as a container's root needs.
mount --bind /disk/tmp /new/var/tmp
mount -t proc proc /new/proc
mount -t sysfs sysfs /new/sys
mount -t cgroup2 -o nsdelegate cgroup2 /new/sys/fs/cgroup
mount -t tmpfs tmpfs /new/run
mount -t devtmpfs devtmpfs /new/dev
mkdir /new/dev/pts /new/dev/shm
mount -t devpts devpts /new/dev/pts
ln -s /proc/self/fd /new/dev/fd
ip link set lo up
cp /command /busybox /new/run/
exec switch_root /new /bin/sh -c 'bash /run/command; echo $? >/dev/ttyS1; /run/busybox poweroff -nf'
INIT
chmod +x "$work/initrd/init"
(cd "$work/initrd" && find . | cpio --quiet --create --format=newc) >"$work/initrd.cpio"
touch "$work/status"
mkfs.ext4 -q -O ^has_journal "$work/disk" 8G >/dev/null

# The CPU is emulated, so no KVM is needed. Its clock counts instructions, so that however slow or busy
# this machine is, the programs inside see a CPU of 1 GHz and pass none of their deadlines for it.
qemu-system-x86_64 -nodefaults -display none -no-reboot -cpu Nehalem -smp 1 -m 3G -icount shift=0 \
  -kernel "$debian/boot/vmlinuz-$release" -initrd "$work/initrd.cpio" -append 'console=ttyS0 quiet panic=-1 mitigations=off cryptomgr.notests' \
  -virtfs local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap \
  -drive "file=$work/disk,format=raw,if=virtio,cache=unsafe" -serial stdio -serial "file:$work/status" </dev/null
status=$(tr -dc 0-9 <"$work/status")
exit "${status:-1}"
