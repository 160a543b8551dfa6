package nri

import (
	"errors"
	"fmt"
	"math/bits"
	"runtime"
	"slices"
	"syscall"

	"github.com/containerd/nri/pkg/api"
	oci "github.com/opencontainers/runtime-spec/specs-go"

	"github.com/gpuslice/gpuslice/nodeagent/internal/gate/call"
)

const (
	ioctl = "ioctl"
	// requestArgument is the index of an ioctl's request.
	requestArgument = 1
)

// architectures are those whose programs a node can run. A filter kills a program of any that it does not name.
var architectures = map[string][]string{
	"amd64": {string(oci.ArchX86_64), string(oci.ArchX86), string(oci.ArchX32)},
	"arm64": {string(oci.ArchAARCH64), string(oci.ArchARM)},
}

var errRestrictsIoctl = errors.New("its seccomp profile restricts ioctl in a way that the gate's rule could undo")

// withGate returns a seccomp policy that shows the driver's calls to the gate at socket, and
// treats every other call as the given one does. A nil policy is that of an unconfined container.
func withGate(policy *api.LinuxSeccomp, socket string) (*api.LinuxSeccomp, error) {
	if policy == nil {
		policy = &api.LinuxSeccomp{DefaultAction: string(oci.ActAllow), Architectures: architectures[runtime.GOARCH]}
	}
	if policy.ListenerPath != "" || slices.ContainsFunc(policy.Syscalls, func(r *api.LinuxSyscall) bool { return r.Action == string(oci.ActNotify) }) {
		return nil, errors.New("its seccomp profile has a listener of its own, and the kernel allows only one")
	}
	// A program that is told ENOSYS tries an older call, and one that is told EPERM gives up.
	if errno := policy.DefaultErrno; errno != nil && syscall.Errno(errno.Value) != syscall.EPERM {
		return nil, fmt.Errorf("its seccomp profile sets defaultErrnoRet to %d, which NRI would drop", errno.Value)
	}
	others, blanket, conditional := splitIoctl(policy.Syscalls)
	gated := &api.LinuxSeccomp{
		DefaultAction: policy.DefaultAction, DefaultErrno: policy.DefaultErrno, Architectures: policy.Architectures, Flags: policy.Flags,
		ListenerPath: socket, Syscalls: others,
	}
	switch {
	case len(blanket) == 0 && passes(policy.DefaultAction) && !slices.ContainsFunc(conditional, mayMatchGated):
		gated.Syscalls = append(gated.Syscalls, conditional...)
	case len(blanket) == 1 && passes(blanket[0]) && len(conditional) == 0:
		// A rule without conditions would win over the gate's, so it is spelt out for all other requests.
		if blanket[0] != policy.DefaultAction {
			gated.Syscalls = append(gated.Syscalls, allRequestsBut(call.Requests, blanket[0])...)
		}
	default:
		return nil, errRestrictsIoctl
	}
	for _, request := range call.Requests {
		gated.Syscalls = append(gated.Syscalls, requestRule(call.RequestMask, request, string(oci.ActNotify)))
	}
	return gated, nil
}

func passes(action string) bool {
	return action == string(oci.ActAllow) || action == string(oci.ActLog)
}

// splitIoctl takes ioctl out of the rules. It returns the rest, the actions that
// apply to every ioctl, and the rules that apply to some.
func splitIoctl(rules []*api.LinuxSyscall) (others []*api.LinuxSyscall, blanket []string, conditional []*api.LinuxSyscall) {
	for _, rule := range rules {
		only := func(names []string) *api.LinuxSyscall {
			return &api.LinuxSyscall{Names: names, Action: rule.Action, ErrnoRet: rule.ErrnoRet, Args: rule.Args}
		}
		rest := slices.DeleteFunc(slices.Clone(rule.Names), func(name string) bool { return name == ioctl })
		if len(rest) > 0 {
			others = append(others, only(rest))
		}
		switch {
		case len(rest) == len(rule.Names):
		case len(rule.Args) > 0:
			conditional = append(conditional, only([]string{ioctl}))
		case !slices.Contains(blanket, rule.Action):
			blanket = append(blanket, rule.Action)
		}
	}
	return others, blanket, conditional
}

// mayMatchGated is false for a rule that names requests, none of which the gate is shown.
func mayMatchGated(rule *api.LinuxSyscall) bool {
	return slices.ContainsFunc(rule.Args, func(arg *api.LinuxSeccompArg) bool {
		mask, value := uint64(call.RequestMask), arg.Value
		if arg.Op == string(oci.OpMaskedEqual) {
			mask, value = mask&arg.Value, arg.ValueTwo
		} else if arg.Op != string(oci.OpEqualTo) {
			return true
		}
		return arg.Index != requestArgument || slices.ContainsFunc(call.Requests, func(r uint64) bool { return r&mask == value&mask })
	})
}

// allRequestsBut returns rules that match each request but the given ones. Seccomp has no masked "not equal".
// But any other request follows one of them for some leading bits, and then has a bit that leaves them all.
func allRequestsBut(requests []uint64, action string) (rules []*api.LinuxSyscall) {
	for bit := range bits.Len(call.RequestMask) {
		mask := uint64(call.RequestMask) >> bit << bit
		var taken []uint64
		for _, request := range requests {
			taken = append(taken, request&mask)
		}
		for _, request := range requests {
			if branch := request&mask ^ 1<<bit; !slices.Contains(taken, branch) {
				rules, taken = append(rules, requestRule(mask, branch, action)), append(taken, branch)
			}
		}
	}
	return rules
}

func requestRule(mask, value uint64, action string) *api.LinuxSyscall {
	return &api.LinuxSyscall{Names: []string{ioctl}, Action: action, Args: []*api.LinuxSeccompArg{
		{Index: requestArgument, Op: string(oci.OpMaskedEqual), Value: mask, ValueTwo: value},
	}}
}
