package share

// DryRunAnnotation holds the DryRun record, which the webhook writes.
const DryRunAnnotation = "gpuslice.dev/dry-run"

// DryRun is the webhook's record of what a pod's dry-run policies would have done, had they been
// in force when it was created. It is for people to read: nothing is placed or limited by it.
type DryRun struct {
	// Policies holds the generation of each dry-run GPUPolicy that covered the pod, by name.
	Policies map[string]int64 `json:"policies,omitempty"`
	// Containers and GPU are what the pod had when it was checked. Another webhook may add either later.
	Containers int  `json:"containers"`
	GPU        bool `json:"gpu,omitempty"`

	Refusals []string `json:"refusals,omitempty"`
	Changes  []string `json:"changes,omitempty"`
	Warnings []string `json:"warnings,omitempty"`
	// Truncated is true if there was no room for all of those.
	Truncated bool `json:"truncated,omitempty"`
}

// DryRunOf reads the DryRun among a pod's annotations. It returns nil if there is none.
func DryRunOf(annotations map[string]string) (*DryRun, error) {
	return decode[DryRun](annotations, DryRunAnnotation)
}

// Encode returns the value of DryRunAnnotation.
func (d DryRun) Encode() (string, error) { return encode(d) }

func (DryRun) validate() error { return nil }
