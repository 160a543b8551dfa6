package nri

import (
	"slices"
	"strings"
	"testing"

	"github.com/containerd/nri/pkg/api"
)

const allow, deny, logged, notify = "SCMP_ACT_ALLOW", "SCMP_ACT_ERRNO", "SCMP_ACT_LOG", "SCMP_ACT_NOTIFY"

func policyOf(defaultAction string, rules ...*api.LinuxSyscall) *api.LinuxSeccomp {
	return &api.LinuxSeccomp{DefaultAction: defaultAction, Syscalls: rules}
}

func rule(action, names string, args ...*api.LinuxSeccompArg) *api.LinuxSyscall {
	return &api.LinuxSyscall{Action: action, Names: strings.Fields(names), Args: args}
}

func argumentIs(index uint32, value uint64) *api.LinuxSeccompArg {
	return &api.LinuxSeccompArg{Index: index, Op: "SCMP_CMP_EQ", Value: value}
}

// actionOn returns the action of each rule that matches a call, or else the default. More than one is a conflict.
func actionOn(policy *api.LinuxSeccomp, name string, request uint64) string {
	var actions string
	for _, r := range policy.Syscalls {
		fails := func(a *api.LinuxSeccompArg) bool {
			if a.Op == "SCMP_CMP_EQ" {
				return request != a.Value
			}
			return request&a.Value != a.ValueTwo
		}
		if slices.Contains(r.Names, name) && !slices.ContainsFunc(r.Args, fails) {
			actions += r.Action
		}
	}
	if actions == "" {
		return policy.DefaultAction
	}
	return actions
}

func TestTheGatesRuleChangesNothingButTheDriversThreeCalls(t *testing.T) {
	const tiocsti = 0x5412
	for name, policy := range map[string]*api.LinuxSeccomp{
		"unconfined":                   nil,
		"a list of what is allowed":    policyOf(deny, rule(allow, "read ioctl"), rule(allow, "personality", argumentIs(1, 8))),
		"a list of what is forbidden":  policyOf(allow, rule(deny, "read")),
		"one request is forbidden":     policyOf(allow, rule(deny, "ioctl read", argumentIs(1, tiocsti))),
		"all is logged":                policyOf(logged),
		"ioctl is logged":              policyOf(deny, rule(logged, "ioctl")),
		"a rule repeats the default":   policyOf(allow, rule(allow, "ioctl")),
		"the default errno is spelled": {DefaultAction: deny, DefaultErrno: &api.OptionalUInt32{Value: 1}, Syscalls: []*api.LinuxSyscall{rule(allow, "ioctl")}},
	} {
		gated, err := withGate(policy, "/run/socket")
		if err != nil || gated.ListenerPath != "/run/socket" {
			t.Fatalf("%s: got %v and %v", name, gated, err)
		}
		if policy == nil {
			policy = policyOf(allow)
		}
		for request := range uint64(1 << 16) {
			want := actionOn(policy, "ioctl", request)
			if request == 0x462a || request == 0x462b || request == 0x464a {
				want, request = notify, 0xc0200000|request
			}
			if got := actionOn(gated, "ioctl", request); got != want {
				t.Fatalf("%s: request %#x gets %s, want %s", name, request, got, want)
			}
		}
		for _, other := range []string{"read", "personality", "mount"} {
			for _, argument := range []uint64{8, tiocsti, 0x462a} {
				if got, want := actionOn(gated, other, argument), actionOn(policy, other, argument); got != want {
					t.Errorf("%s: %s(%#x) gets %s, want %s", name, other, argument, got, want)
				}
			}
		}
	}
}

func TestAProfileThatTheRuleWouldChangeIsLeftAlone(t *testing.T) {
	for name, tc := range map[string]struct {
		policy *api.LinuxSeccomp
		want   string
	}{
		"a listener":                     {&api.LinuxSeccomp{DefaultAction: allow, ListenerPath: "/run/own"}, "listener of its own"},
		"a rule that notifies":           {policyOf(allow, rule(notify, "mount")), "listener of its own"},
		"ENOSYS by default":              {&api.LinuxSeccomp{DefaultAction: deny, DefaultErrno: &api.OptionalUInt32{Value: 38}}, "defaultErrnoRet to 38"},
		"ioctl is not allowed":           {policyOf(deny, rule(allow, "read")), "restricts ioctl"},
		"ioctl is forbidden":             {policyOf(allow, rule(deny, "ioctl")), "restricts ioctl"},
		"a driver's call is forbidden":   {policyOf(allow, rule(deny, "ioctl", argumentIs(1, 0xc020462a))), "restricts ioctl"},
		"one descriptor is forbidden":    {policyOf(allow, rule(deny, "ioctl", argumentIs(0, 3))), "restricts ioctl"},
		"a range is forbidden":           {policyOf(allow, rule(deny, "ioctl", &api.LinuxSeccompArg{Index: 1, Op: "SCMP_CMP_GT", Value: 9})), "restricts ioctl"},
		"the driver's type is forbidden": {policyOf(allow, rule(deny, "ioctl", &api.LinuxSeccompArg{Index: 1, Op: "SCMP_CMP_MASKED_EQ", Value: 0xff00, ValueTwo: 0x4600})), "restricts ioctl"},
		"only some are allowed":          {policyOf(deny, rule(allow, "ioctl", argumentIs(1, 0x5401))), "restricts ioctl"},
	} {
		if got, err := withGate(tc.policy, "/run/socket"); err == nil || !strings.Contains(err.Error(), tc.want) {
			t.Errorf("%s: got %v and %v", name, got, err)
		}
	}
}
