package report

import (
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"sigs.k8s.io/yaml"

	"github.com/gpuslice/gpuslice/cmd/kubectl-gpuslice/internal/cluster"
)

func TestAnAuditCountsOnlyWhatTodaysPolicyWouldDo(t *testing.T) {
	const before, after = `namespace: a, creationTimestamp: "2026-01-01T00:00:00Z"`, `namespace: a, creationTimestamp: "2026-01-03T00:00:00Z"`
	record := func(fields string) string {
		return `annotations: {gpuslice.dev/dry-run: '{"version":1,"policies":` + fields + `}'}`
	}
	ownedBy := func(uid string) string { return "ownerReferences: [{uid: " + uid + ", controller: true}]" }
	var d cluster.DryRuns
	err := yaml.Unmarshal([]byte(`
Policies:
- metadata: {name: p, namespace: a, generation: 2, creationTimestamp: "2026-01-02T00:00:00Z"}
  spec: {dryRun: true, selector: {matchExpressions: [{key: exempt, operator: DoesNotExist}]}}
- metadata: {name: broken, namespace: a}
  spec: {dryRun: true}
  status: {conditions: [{type: Valid, status: "False"}]}
Controllers: {old: {kind: Deployment, name: web}, new: {kind: Deployment, name: web}}
Pods:
- metadata: {`+after+`, `+ownedBy("old")+`, `+record(`{"p":1},"refusals":["by an earlier policy"]`)+`}
- metadata: {`+after+`, `+ownedBy("new")+`, `+record(`{"p":2},"changes":["gets a share"]`)+`}
- metadata: {`+after+`, `+ownedBy("new")+`, `+record(`{"p":2},"changes":["gets a share"],"warnings":["\u001b[2J"]`)+`}
- metadata: {`+after+`, name: large, `+record(`{"p":2},"refusals":["too large"]`)+`}
- metadata: {`+after+`, name: native, `+record(`{"p":2}`)+`}
- metadata: {`+after+`, name: no-gpu}
- metadata: {`+before+`, name: veteran}
- metadata: {`+before+`, name: exempt, labels: {exempt: "true"}}
`), &d)
	if err != nil {
		t.Fatal(err)
	}
	audit, gaps := NewAudit(&d)
	var out strings.Builder
	audit.Print(&out)
	if diff := cmp.Diff(`NAMESPACE   WORKLOAD         REFUSED   CHANGED   UNCHANGED   UNCHECKED
a           deployment/web   0         2         0           1
a           pod/large        1         0         0           0
a           pod/native       0         0         1           0
a           pod/veteran      0         0         0           1

deployment/web in a:
  would warn:  [2J
  would change: gets a share

pod/large in a:
  would be refused: too large
`, strings.Split(out.String(), "\nUnchecked")[0]); diff != "" {
		t.Errorf("the audit (-want +got):\n%s", diff)
	}
	if !audit.Refuses() || len(gaps) != 1 || !strings.Contains(gaps[0], "a/broken is invalid") {
		t.Errorf("it refuses: %t, with the gaps %q", audit.Refuses(), gaps)
	}
}
